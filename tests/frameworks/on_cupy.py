"""A CuPy tenant."""

import cupy
from protocol import Reply, Tenant, serve
from rounds import Round, mixing


class CupyTenant(Tenant):
    def allocate(self, size: int) -> object:
        block = cupy.empty(size, dtype=cupy.uint8)
        block.data.memset(1, size)
        return block

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, cupy.cuda.memory.OutOfMemoryError)

    def new_round(self, _kind: str) -> Round:
        return mixing(cupy, lambda function: function)

    def free_all(self) -> Reply:
        super().free_all()
        cupy.get_default_memory_pool().free_all_blocks()
        return {}

    def info(self) -> Reply:
        free, total = cupy.cuda.runtime.memGetInfo()
        return {"free": free, "total": total}

    def add_up(self, count: str) -> Reply:
        return {"sum": int(cupy.arange(int(count)).sum())}


if __name__ == "__main__":
    serve(CupyTenant())
