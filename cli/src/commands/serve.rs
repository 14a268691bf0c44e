//! `gpuslice serve`: Prometheus metrics, a health route, the guard and the arbiter.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::process::ExitCode;

use gpuslice_daemon::supervisor;
use gpuslice_host::config::{Config, GuardAction};

#[derive(clap::Args)]
pub struct Args {
    /// Where to serve /metrics and /healthz. There is no authentication; `:9410` means every IPv4 address
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9410", value_parser = address)]
    listen: SocketAddr,
    /// What to do about a slice that is over its memory limit: off, report or kill [default: the config's `guard`]
    #[arg(long, value_name = "ACTION")]
    guard: Option<GuardAction>,
    /// Leave the arbiter to a daemon that borrowers start, so that swap space does not count against this one's cgroup
    #[arg(long)]
    no_arbiter: bool,
    /// Keep a daemon with no HTTP running, for as long as a slice needs one
    #[arg(long, hide = true)]
    supervise: bool,
    /// Be that daemon, as the child of this process
    #[arg(long, value_name = "PID", hide = true)]
    supervisor: Option<u32>,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let mut config = Config::load()?;
    config.guard = args.guard.unwrap_or(config.guard);
    match args.supervisor {
        Some(parent) => {
            supervisor::serve(&config, parent).inspect_err(|error| supervisor::report(config.paths(), error))
        }
        None if args.supervise => {
            supervisor::supervise(&config).inspect_err(|error| supervisor::report(config.paths(), error))
        }
        None => gpuslice_daemon::run(config, Some(args.listen), !args.no_arbiter, || Ok(())),
    }?;
    Ok(ExitCode::SUCCESS)
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let every_address = text.trim().strip_prefix(':').and_then(|port| port.parse::<u16>().ok());
    let address = every_address.map(|port| (Ipv4Addr::UNSPECIFIED, port).into());
    let address = address.or_else(|| text.trim().to_socket_addrs().ok()?.next());
    address.filter(|address| address.port() != 0).ok_or("write an address and a port, such as 127.0.0.1:9410")
}
