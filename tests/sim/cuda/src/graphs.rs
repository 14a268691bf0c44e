//! Graphs of captured kernels and allocation nodes. An executable graph is a copy of its graph.

use gpuslice_sim_kernel::{Out, c_api};

use crate::virtual_memory::Properties;
use crate::work::submit;
use crate::{error, put, state};

#[derive(Clone, Default)]
pub struct Graph {
    pub work_ns: u64,
    /// Each node's ordinal, address and size. The memory is taken at a launch.
    allocations: Vec<(i32, u64, u64)>,
}

/// `CUDA_MEM_ALLOC_NODE_PARAMS`
#[repr(C)]
struct AllocationNode {
    pool: Properties,
    unused: [u64; 11],
    size: u64,
    address: u64,
}

c_api! {
    fn cuGraphCreate(graph: Out<usize>, _flags: u32) {
        put(graph, state()?.graphs.add(Graph::default()))
    }

    fn cuGraphAddMemAllocNode(
        handle: Out<u64>, graph: usize, _after: usize, _after_count: usize, node: Option<&mut AllocationNode>
    ) {
        let (node, mut state) = (node.ok_or(error::INVALID_VALUE)?, state()?);
        node.address = state.blocks.reserve(node.size)?;
        state.graphs.get(graph)?.allocations.push((node.pool.location_id, node.address, node.size));
        put(handle, node.address)
    }

    fn cuGraphInstantiateWithFlags | cuGraphInstantiate_v2 (executable: Out<usize>, graph: usize) {
        let graphs = &mut state()?.graphs;
        let copy = graphs.get(graph)?.clone();
        put(executable, graphs.add(copy))
    }

    fn cuGraphLaunch(executable: usize, stream: usize) {
        let mut state = state()?;
        let graph = state.graphs.get(executable)?.clone();
        for (ordinal, address, size) in graph.allocations {
            if state.blocks.by_address.contains_key(&address) {
                return Err(error::INVALID_VALUE);
            }
            let block = state.pools.for_graphs(ordinal)?.allocate(size)?;
            state.blocks.by_address.insert(address, block);
        }
        submit(&mut state, stream, graph.work_ns)
    }

    fn cuGraphDestroy | cuGraphExecDestroy (graph: usize) {
        state()?.graphs.take(graph).map(drop)
    }

    fn cuDeviceGraphMemTrim(ordinal: i32) {
        state()?.pools.for_graphs(ordinal)?.trim_to(0);
        Ok(())
    }
}
