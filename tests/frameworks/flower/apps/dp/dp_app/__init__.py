"""FedAvg with central differential privacy."""
