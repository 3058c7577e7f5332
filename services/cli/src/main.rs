//! The `kubebus` command.

fn main() {}
