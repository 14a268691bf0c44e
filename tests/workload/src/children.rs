//! The workload's children, which are workloads too, and its `exec`.

use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::{env, fs};

use serde_json::{Value, json};

use crate::command::{Failure, Reply, Result, done};
use crate::process::checked;

fn fork() -> io::Result<i32> {
    // SAFETY: glibc keeps its allocator usable in the child, and no other thread here holds a lock that the child takes.
    checked(unsafe { libc::fork() })
}

fn exit_at_once(code: i32) -> ! {
    // SAFETY: the exit handlers, libcuda's among them, are the parent's and must not run in a forked child.
    unsafe { libc::_exit(code) }
}

fn wait_for(pid: i32) -> io::Result<ExitStatus> {
    let mut status = 0;
    // SAFETY: the call writes only `status`.
    checked(unsafe { libc::waitpid(pid, &mut status, 0) })?;
    Ok(ExitStatus::from_raw(status))
}

/// Forks workers that, like a data loader's, map and unmap host memory and make an `ioctl`, but use no GPU.
pub fn fork_many(count: usize) -> Reply {
    let mut workers = Vec::new();
    for _ in 0..count {
        match fork()? {
            0 => {
                let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
                // SAFETY: the mapping is new and never used, and FIONREAD writes one int.
                let status = unsafe {
                    libc::ioctl(0, libc::FIONREAD, &mut 0);
                    libc::munmap(libc::mmap(std::ptr::null_mut(), 1 << 21, access, flags, -1, 0), 1 << 21)
                };
                exit_at_once(status)
            }
            pid => workers.push(pid),
        }
    }
    let statuses = workers.into_iter().map(wait_for).collect::<io::Result<Vec<_>>>()?;
    Ok(json!({"succeeded": statuses.iter().filter(|status| status.success()).count()}))
}

/// Runs a program to its end, `count` times over.
pub fn run_many(count: usize, program: &str) -> Reply {
    for _ in 0..count {
        let status = Command::new(program).status()?;
        if !status.success() {
            return Err(Failure::fault(format!("{program} ended with {status}")));
        }
    }
    done()
}

/// This program again, behind a wrapper such as `env -i` if there is one.
fn again(wrapper: &[&str]) -> io::Result<Command> {
    let program = env::current_exe()?;
    let Some((first, rest)) = wrapper.split_first() else { return Ok(Command::new(program)) };
    let mut command = Command::new(first);
    command.args(rest).arg(program);
    Ok(command)
}

/// Starts afresh in the same process. The answer is that of `status` in the new program.
pub fn exec(wrapper: &[&str]) -> Reply {
    Err(again(wrapper)?.arg("status").arg("-").exec().into())
}

struct Child {
    pid: i32,
    commands: Option<PipeWriter>,
    replies: BufReader<PipeReader>,
}

#[derive(Default)]
pub struct Children(Vec<Child>);

impl Children {
    /// `start` gets the child's stdin and stdout, and gives its PID.
    fn add(&mut self, start: impl FnOnce(PipeReader, PipeWriter) -> Result<i32>) -> Reply {
        let ((stdin, commands), (replies, stdout)) = (io::pipe()?, io::pipe()?);
        let pid = start(stdin, stdout)?;
        self.0.push(Child { pid, commands: Some(commands), replies: BufReader::new(replies) });
        Ok(json!({"child": self.0.len() - 1, "pid": pid}))
    }

    fn get(&mut self, child: usize) -> Result<&mut Child> {
        self.0.get_mut(child).ok_or_else(|| Failure::fault(format!("there is no child {child}")))
    }

    pub fn spawn(&mut self, wrapper: &[&str]) -> Reply {
        self.add(|stdin, stdout| Ok(again(wrapper)?.stdin(stdin).stdout(stdout).spawn()?.id().cast_signed()))
    }

    /// A child with no `exec`. CUDA does not work in it if the parent has used CUDA already.
    pub fn fork(&mut self) -> Reply {
        self.add(|stdin, stdout| {
            let pid = fork()?;
            if pid != 0 {
                return Ok(pid);
            }
            // SAFETY: descriptors 0 and 1 are replaced, not closed, and from here on only these two files use them.
            let (stdin, stdout) = unsafe {
                libc::dup2(stdin.as_raw_fd(), 0);
                libc::dup2(stdout.as_raw_fd(), 1);
                (fs::File::from_raw_fd(0), fs::File::from_raw_fd(1))
            };
            exit_at_once(crate::serve(BufReader::new(stdin).lines().map_while(io::Result::ok), stdout).is_err().into())
        })
    }

    pub fn send(&mut self, child: usize, command: &str) -> Reply {
        let commands = self.get(child)?.commands.as_mut().ok_or_else(|| Failure::fault("the child has ended"))?;
        commands.write_all(format!("{command}\n").as_bytes())?;
        done()
    }

    pub fn receive(&mut self, child: usize) -> Reply {
        let mut line = String::new();
        if self.get(child)?.replies.read_line(&mut line)? == 0 {
            return Err(Failure::fault(format!("child {child} ended without an answer")));
        }
        Ok(json!({"reply": serde_json::from_str::<Value>(&line).map_err(Failure::fault)?}))
    }

    pub fn signal(&mut self, child: usize, signal: i32) -> Reply {
        let pid = self.get(child)?.pid;
        // SAFETY: it touches no memory.
        checked(unsafe { libc::kill(pid, signal) })?;
        done()
    }

    /// Asks the child to end, if it has not, and waits until it has.
    pub fn wait(&mut self, child: usize) -> Reply {
        let child = self.get(child)?;
        // An end of file would not do, as forked siblings hold the pipe too. A dead child needs no telling.
        let _ = child.commands.take().map(|mut commands| commands.write_all(b"exit\n"));
        let status = wait_for(child.pid)?;
        Ok(json!({"code": status.code(), "signal": status.signal()}))
    }
}
