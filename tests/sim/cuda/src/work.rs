//! Launches, streams and events. All the streams of a context feed one queue, which runs in order.

use std::thread;
use std::time::Duration;

use gpuslice_sim_kernel::abi::{Plain, Work, status, touch};
use gpuslice_sim_kernel::{Out, c_api};

use crate::contexts::current_handle;
use crate::graphs::Graph;
use crate::modules::{SHORT_KERNEL, SPIN};
use crate::{Result, State, driver, error, from_status, put, state};

const SHORT_KERNEL_NS: u64 = 1000;
/// How often a waiter looks at channels that are closed.
const CLOSED_POLL: Duration = Duration::from_micros(500);
const LONGEST_SLEEP: Duration = Duration::from_millis(50);
/// The null, the legacy and the per-thread stream.
const LAST_DEFAULT_STREAM: usize = 2;

pub struct Stream {
    context: usize,
    capture: Option<Graph>,
}

/// A point in a context's queue.
#[derive(Clone, Copy)]
pub struct Mark {
    context: usize,
    submitted_ns: u64,
}

fn context_of(state: &mut State, stream: usize) -> Result<usize> {
    if stream <= LAST_DEFAULT_STREAM { Ok(current_handle()) } else { Ok(state.streams.get(stream)?.context) }
}

/// Adds to a context's queue, and returns the queue's state with all that was ever added.
fn ring(state: &mut State, context: usize, add_ns: u64) -> Result<(Work, u64)> {
    let context = state.contexts.all.get(context).map_err(|_| error::INVALID_CONTEXT)?;
    let mut work = Work { add_ns, ..Work::zeroed() };
    loop {
        match driver()?.client.touch(context.channels.compute_group(), touch::WORK, &mut work) {
            Err(status::INSUFFICIENT_RESOURCES) => thread::sleep(CLOSED_POLL),
            result => break result.map_err(from_status)?,
        }
    }
    context.submitted_ns += add_ns;
    Ok((work, context.submitted_ns))
}

pub fn submit(state: &mut State, stream: usize, work_ns: u64) -> Result<()> {
    if let Ok(Stream { capture: Some(graph), .. }) = state.streams.get(stream) {
        graph.work_ns += work_ns;
        return Ok(());
    }
    let context = context_of(state, stream)?;
    ring(state, context, work_ns).map(drop)
}

fn end_of(stream: usize) -> Result<Mark> {
    let mut state = state()?;
    let context = context_of(&mut state, stream)?;
    let submitted_ns = state.contexts.all.get(context).map_err(|_| error::INVALID_CONTEXT)?.submitted_ns;
    Ok(Mark { context, submitted_ns })
}

/// How long to sleep before looking again, or none if the queue has passed the mark.
fn time_until(mark: Mark) -> Result<Option<Duration>> {
    let (work, submitted_ns) = ring(&mut *state()?, mark.context, 0)?;
    // The work cannot end sooner than with the whole card, so this never oversleeps.
    let soonest = Duration::from_nanos(work.remaining_ns.saturating_sub(submitted_ns - mark.submitted_ns));
    let floor = if work.closed == 0 { Duration::ZERO } else { CLOSED_POLL };
    Ok((!soonest.is_zero()).then_some(soonest.clamp(floor, LONGEST_SLEEP)))
}

fn wait(mark: Mark) -> Result<()> {
    while let Some(pause) = time_until(mark)? {
        thread::sleep(pause);
    }
    state()?.pools.synchronized();
    Ok(())
}

fn event(handle: usize) -> Result<Option<Mark>> {
    state()?.events.get(handle).copied()
}

c_api! {
    fn cuLaunchKernel(
        function: usize, _grid_x: u32, _grid_y: u32, _grid_z: u32, _block_x: u32, _block_y: u32, _block_z: u32,
        _shared: u32, stream: usize, parameters: Option<&Option<&u64>>, _extra: usize
    ) {
        let work_ns = match function {
            SPIN => *parameters.copied().flatten().ok_or(error::INVALID_VALUE)?,
            SHORT_KERNEL => SHORT_KERNEL_NS,
            _ => return Err(error::INVALID_HANDLE),
        };
        submit(&mut *state()?, stream, work_ns.max(SHORT_KERNEL_NS))
    }

    fn cuCtxSynchronize() {
        wait(end_of(0)?)
    }

    fn cuStreamCreate(stream: Out<usize>, _flags: u32) {
        let mut state = state()?;
        state.contexts.current()?;
        put(stream, state.streams.add(Stream { context: current_handle(), capture: None }))
    }

    fn cuStreamBeginCapture_v2(stream: usize, _mode: u32) {
        state()?.streams.get(stream)?.capture = Some(Graph::default());
        Ok(())
    }

    fn cuStreamEndCapture(stream: usize, graph: Out<usize>) {
        let mut state = state()?;
        let captured = state.streams.get(stream)?.capture.take().ok_or(error::INVALID_VALUE)?;
        put(graph, state.graphs.add(captured))
    }

    fn cuEventCreate(event: Out<usize>, _flags: u32) {
        put(event, state()?.events.add(None))
    }

    fn cuEventRecord(event: usize, stream: usize) {
        let mark = end_of(stream)?;
        *state()?.events.get(event)? = Some(mark);
        Ok(())
    }

    fn cuEventSynchronize(handle: usize) {
        event(handle)?.map_or(Ok(()), wait)
    }

    fn cuEventDestroy_v2(event: usize) {
        state()?.events.take(event).map(drop)
    }
}
