"""The files that take a project to Compose and Kubernetes."""
