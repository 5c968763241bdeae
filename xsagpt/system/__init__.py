"""What talks to the terminal, the disk and the device."""
