"""A PyTorch network, trained with FedAdam and evaluated centrally."""
