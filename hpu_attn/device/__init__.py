"""Everything that differs between devices, behind `Device`."""
