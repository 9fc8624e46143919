"""What reads or rebuilds a state: summary, metrics, sharding and conversion."""
