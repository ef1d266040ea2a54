"""FedAvg with NumPyClient, client_fn and server_fn."""
