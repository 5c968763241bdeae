"""From config files and flags to settings."""
