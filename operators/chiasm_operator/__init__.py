"""The Kubernetes operator: turns each VisionService into a KubeRay RayService and an endpoint."""
