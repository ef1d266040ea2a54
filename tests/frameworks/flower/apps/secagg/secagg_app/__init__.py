"""FedAvg under SecAgg+."""
