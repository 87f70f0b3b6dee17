"""What the deployments need of Ray: clients over handles, placement, metrics, and the local cluster."""
