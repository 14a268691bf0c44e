"""A JAX tenant."""

import jax
from protocol import Reply, Tenant, serve
from rounds import Round, mixing


class JaxTenant(Tenant):
    def allocate(self, size: int) -> object:
        return jax.numpy.ones(size, dtype="uint8").block_until_ready()

    def is_out_of_memory(self, error: Exception) -> bool:
        return "RESOURCE_EXHAUSTED" in str(error)

    def new_round(self, _kind: str) -> Round:
        return mixing(jax.numpy, jax.jit)

    def info(self) -> Reply:
        return {"pool": jax.devices("gpu")[0].memory_stats()["bytes_limit"]}

    def add_up(self, count: str) -> Reply:
        return {"sum": int(jax.numpy.arange(int(count)).sum())}


if __name__ == "__main__":
    serve(JaxTenant())
