"""What every operation needs. Nothing here knows any of them."""
