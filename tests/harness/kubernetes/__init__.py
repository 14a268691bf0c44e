"""A real Kubernetes cluster of one node, in the private namespaces of a `Host`."""

from harness.kubernetes.api import Refused
from harness.kubernetes.cluster import RESOURCE, Cluster
from harness.kubernetes.tenant import Tenant, container, deployment, pod, quantity

__all__ = ["RESOURCE", "Cluster", "Refused", "Tenant", "container", "deployment", "pod", "quantity"]
