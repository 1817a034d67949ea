//! The `ancor` command line.

mod arguments;
mod bundled;
mod commands;
mod output;
mod progress;

use clap::Parser;

fn main() {
    let arguments = arguments::Arguments::parse();
    let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => runtime,
        Err(error) => {
            output::tell(format_args!("error: cannot start: {error}"));
            std::process::exit(1);
        }
    };
    let status = runtime.block_on(commands::run(arguments)).unwrap_or_else(|error| {
        output::error(&error);
        1
    });
    // Dropping the runtime would wait for a read of standard input that `instance exec` left open.
    std::process::exit(status);
}
