"""What patched trainers share, whatever their framework."""
