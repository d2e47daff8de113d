"""Other libraries' calls on the workloads' inputs."""
