"""What patched trainers share, whatever their framework: the means to keep their state in `ccwf.client.state`."""
