//! Streaming responses: server-sent events, and a command's output as such events.

use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use ancor_conductor::Result;
use ancor_sites::transport::Streams;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;
use tokio_util::sync::PollSender;

use super::access::revoked;
use crate::api::{Bytes, Caller, Json, Output, Update};

const LINGER: Duration = Duration::from_secs(2);

/// Each item must serialize to an object, whose `event` field becomes the event's name.
pub(super) fn events(items: impl Stream<Item = impl Serialize> + Send + 'static) -> Response {
    let events = items.map(|item| {
        let item = json!(item);
        let name = item["event"].as_str().unwrap_or("message");
        Ok::<_, Infallible>(Event::default().event(name).data(item.to_string()))
    });
    // nginx would otherwise hold events back.
    ([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::default()))
        .into_response()
}

/// Replies with a change's plan. If the change runs and the client accepts events, the plan is the
/// first event, and the updates follow it.
pub(super) fn reply_to_change<P: Serialize>(
    headers: &HeaderMap,
    is_dry_run: bool,
    plan: P,
    as_update: fn(Box<P>) -> Update,
    mut updates: mpsc::UnboundedReceiver<Update>,
) -> Response {
    let accepted = headers.get(header::ACCEPT).and_then(|it| it.to_str().ok());
    if is_dry_run {
        Json(plan).into_response()
    } else if accepted.is_some_and(|it| it.contains("text/event-stream")) {
        let rest = stream::poll_fn(move |context| updates.poll_recv(context));
        events(stream::iter([as_update(plan.into())]).chain(rest))
    } else {
        (StatusCode::ACCEPTED, Json(plan)).into_response()
    }
}

/// Sends a log as it is. A failure aborts the response, which is how the client learns of it.
pub(super) fn plain_text(receiver: mpsc::Receiver<Output>) -> Response {
    let chunks = received(receiver).map(|item| match item {
        Output::Stdout { bytes } | Output::Stderr { bytes } => Ok(bytes.0),
        Output::Exit { .. } => Ok(Vec::new()),
        Output::Error { problem } => Err(io::Error::other(problem.detail)),
    });
    let body = axum::body::Body::from_stream(chunks);
    ([("content-type", "text/plain; charset=utf-8")], body).into_response()
}

pub(super) fn received<T: Send>(mut receiver: mpsc::Receiver<T>) -> impl Stream<Item = T> + Send {
    stream::poll_fn(move |context| receiver.poll_recv(context))
}

/// Streams a command's output until it ends, the client disconnects, or the token is revoked.
pub(super) async fn relay(
    caller: Caller,
    sender: mpsc::Sender<Output>,
    input: &mut (dyn AsyncRead + Send + Unpin),
    command: impl AsyncFnOnce(Streams<'_>) -> Result<i32>,
) {
    let pipe = |wrap| Pipe { sender: PollSender::new(sender.clone()), wrap };
    let (mut output, mut errors) =
        (pipe(|bytes| Output::Stdout { bytes }), pipe(|bytes| Output::Stderr { bytes }));
    let streams = Streams { input, output: &mut output, errors: &mut errors };
    let last = tokio::select! {
        outcome = command(streams) => match outcome {
            Ok(status) => Output::Exit { status },
            Err(error) => Output::Error { problem: error.into() },
        },
        problem = revoked(&caller) => Output::Error { problem },
        () = sender.closed() => return,
    };
    let _ = sender.send(last).await;
    // Closing a connection with input unread resets it, and the client would lose the last event.
    let _ = tokio::time::timeout(LINGER, tokio::io::copy(input, &mut tokio::io::sink())).await;
}

struct Pipe {
    sender: PollSender<Output>,
    wrap: fn(Bytes) -> Output,
}

impl AsyncWrite for Pipe {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let item = (self.wrap)(Bytes(bytes.into()));
        let sent =
            ready!(self.sender.poll_reserve(context)).and_then(|()| self.sender.send_item(item));
        Poll::Ready(sent.map(|()| bytes.len()).map_err(|_| io::ErrorKind::BrokenPipe.into()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
