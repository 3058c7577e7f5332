//! Runs gofmt and `go vet` on the Go contenders, installing Go first if need be.

use std::error::Error;
use std::path::Path;
use std::process::Command;

use kubebus_sandbox::tools;

fn main() -> Result<(), Box<dyn Error>> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../contenders/go");
    let root = String::from_utf8(tools::go()?.args(["env", "GOROOT"]).output()?.stdout)?;
    let mut gofmt = Command::new(Path::new(root.trim()).join("bin/gofmt"));
    let format = gofmt.args(["-d", "."]).current_dir(&source).output()?;
    if !format.status.success() || !format.stdout.is_empty() {
        eprint!("{}", String::from_utf8_lossy(&[format.stdout, format.stderr].concat()));
        return Err("gofmt failed".into());
    }
    // It compiles every dependency, which is quicker unoptimised.
    let vet =
        tools::go()?.args(["vet", "-gcflags=all=-N -l -dwarf=false", "."]).current_dir(&source).status()?;
    if vet.success() { Ok(()) } else { Err("go vet failed".into()) }
}
