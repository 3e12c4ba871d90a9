"""What the tests stand on. Nothing here knows the product but through its public behaviour."""
