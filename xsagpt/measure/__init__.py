"""What the scripts in eval/ share."""
