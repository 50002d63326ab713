"""What every backend shares: inputs, outputs, their shapes, the merge rule and dropout."""
