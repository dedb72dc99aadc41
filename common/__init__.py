"""What everything else stands on: errors, flags, run folders, the device, and geometry."""
