"""FedAvg with messages, a mod, and state that nodes keep between rounds."""
