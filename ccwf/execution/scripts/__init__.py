"""The executor's side of a training script. The script's own side is `ccwf.client`."""
