description: NVIDIA GPU nodes of any cluster, on the pod network
