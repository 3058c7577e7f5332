//! Child processes that cannot outlive this one.

/// On Linux, has the child killed when the thread that starts it ends, even by SIGKILL.
pub fn die_with_parent(command: &mut tokio::process::Command) -> &mut tokio::process::Command {
    #[cfg(target_os = "linux")]
    #[expect(unsafe_code, reason = "only the child can ask for the signal")]
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe {
        command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL)?));
    }
    command
}
