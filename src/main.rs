//! The `ancor` command line, and its server.

mod api;
mod cli;
mod logging;
mod server;
mod text;

use clap::Parser;
use tokio::runtime::Builder;

use api::STACK_SIZE;
use cli::arguments::{Arguments, Command};
use cli::output;

/// Planning allocates millions of small values, for which mimalloc is faster than the default.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    let arguments = Arguments::parse();
    let is_server = matches!(arguments.command, Command::Serve(_));
    let mut builder =
        if is_server { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    let runtime = match builder.thread_stack_size(STACK_SIZE).enable_all().build() {
        Ok(runtime) => runtime,
        Err(error) => {
            output::eprint(format_args!("error: cannot start: {error}"));
            std::process::exit(1);
        }
    };
    let logging = logging::start(arguments.global.verbose, is_server && arguments.global.json);
    let status =
        logging.and_then(|()| runtime.block_on(cli::run(arguments))).unwrap_or_else(|error| {
            output::error(&error);
            1
        });
    // Dropping the runtime would wait for a read of standard input that `instance exec` left open.
    std::process::exit(status);
}
