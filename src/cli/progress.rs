//! Shows a change's progress, with bars on a terminal and one line per event elsewhere.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use ancor_conductor::event::Event;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use tracing::Level;

use super::output::eprint;

pub struct Progress {
    display: MultiProgress,
    total: ProgressBar,
    running: Mutex<HashMap<usize, ProgressBar>>,
}

impl Progress {
    pub fn new() -> Self {
        // Log lines would garble the progress bars.
        if tracing::enabled!(Level::DEBUG) { Self::plain() } else { Self::on(MultiProgress::new()) }
    }

    /// Prints lines even on a terminal, so that a prompt can share the terminal.
    pub fn plain() -> Self {
        Self::on(MultiProgress::with_draw_target(ProgressDrawTarget::hidden()))
    }

    fn on(display: MultiProgress) -> Self {
        let style = style("{bar:30} {pos}/{len} steps, {elapsed}");
        let total = display.add(ProgressBar::new(0).with_style(style));
        Self { display, total, running: Mutex::default() }
    }

    pub fn show(&self, event: Event) {
        let mut running = self.running.lock().unwrap_or_else(PoisonError::into_inner);
        let (id, line) = match event {
            Event::Preparing(text) => return self.line(text),
            Event::Began { steps } => {
                return self.total.set_length(self.total.position() + steps as u64);
            }
            Event::Replanning { failures, retry, retries } => {
                for failure in failures {
                    self.line(&format!("{}: {}", failure.step.subject, failure.message));
                }
                return self
                    .line(&format!("Planning again from what is there ({retry} of {retries})."));
            }
            Event::Started(step) if self.display.is_hidden() => {
                return eprint(format_args!("started  {step}"));
            }
            Event::Started(step) => {
                let style = style("{spinner:8} {msg}  {elapsed}");
                let bar = ProgressBar::new_spinner().with_style(style);
                let bar =
                    self.display.insert_before(&self.total, bar.with_message(step.to_string()));
                bar.enable_steady_tick(Duration::from_millis(120));
                running.insert(step.id, bar);
                return;
            }
            Event::Succeeded(step, took) => {
                (step.id, format!("done     {step}  {:.1}s", took.as_secs_f32()))
            }
            Event::Failed(failure) => (failure.step.id, format!("FAILED   {}", failure.step)),
        };
        if let Some(bar) = running.remove(&id) {
            bar.finish_and_clear();
            self.display.remove(&bar);
        }
        self.total.inc(1);
        self.line(&line);
    }

    pub fn line(&self, text: &str) {
        self.display.suspend(|| eprint(text));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.total.finish_and_clear();
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar())
}
