"""The public function and classes, and what turns their arguments into the op's."""
