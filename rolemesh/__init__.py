"""Teams of agents as a distributed system."""
