//! Follows a cell to its end over the connection protocol, on which an interrupted cell still gets its reply.

use handler_host::session::{CellEvent, CellReply};
use handler_host::{Error, ErrorKind};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::mpsc;

use super::printer::Printer;
use super::{Ending, gave_up};
use crate::client::Client;
use crate::commands::session::remote::{Remote, parse};
use crate::signals::Signals;

const CANCEL: &[u8] = b"cancel 1 0\n";
const MAX_HEADER: u64 = 128;

#[derive(Deserialize)]
struct Response {
    body: CellReply,
}

#[derive(Deserialize)]
struct Refusal {
    error: Error,
}

/// The first signal interrupts the cell, and a second one ends the wait for that.
pub(super) async fn follow(
    session: &Remote,
    body: Value,
    mut printer: Printer,
    signals: &mut Signals,
) -> Result<(Ending, Printer), Error> {
    let client = &session.client;
    let frame = json!({"session": session.name, "cell": body, "logs": true}).to_string();
    let open = async {
        let (reader, mut writer) = tokio::io::split(client.upgrade().await?);
        let mut reader = BufReader::new(reader);
        // The server's hello.
        read_frame(client, &mut reader).await?;
        let frame = format!("cell 1 {}\n{frame}", frame.len());
        writer.write_all(frame.as_bytes()).await.map_err(|why| client.lost(why))?;
        Ok::<_, Error>((reader, writer))
    };
    let (reader, mut writer) = tokio::select! { opened = open => opened?, _ = signals.next() => return Err(gave_up()) };

    // A reader such as a pager may pause for longer than the server would wait. The server bounds a cell's output.
    let (events, mut unprinted) = mpsc::unbounded_channel();
    let printing = tokio::task::spawn_blocking(move || {
        while let Some(event) = unprinted.blocking_recv().filter(|_| !printer.has_failed()) {
            printer.event(event);
        }
        printer
    });
    let (mut signal, mut is_interrupted) = (None, false);
    let reply = {
        let mut reading = std::pin::pin!(read_reply(client, reader, &events));
        loop {
            tokio::select! {
                reply = &mut reading => break reply,
                next = signals.next() => if signal.replace(next).is_some() {
                    return Err(gave_up());
                },
                () = events.closed(), if !is_interrupted => {}
            }
            is_interrupted = true;
            // If this fails, so does the reading.
            let _ = writer.write_all(CANCEL).await;
        }
    };
    drop(events);
    let printer = tokio::select! { printer = printing => printer, _ = signals.next() => return Err(gave_up()) };
    let printer = printer.map_err(|why| Error::new(ErrorKind::Internal, format!("cannot print: {why}")))?;
    Ok(((reply?, signal), printer))
}

async fn read_reply(
    client: &Client,
    mut reader: impl AsyncBufRead + Unpin,
    events: &mpsc::UnboundedSender<CellEvent>,
) -> Result<CellReply, Error> {
    loop {
        let (tag, json) = read_frame(client, &mut reader).await?;
        let event = match tag.as_str() {
            "stdout" => CellEvent::Stdout(parse(&json)?),
            "stderr" => CellEvent::Stderr(parse(&json)?),
            "display" => CellEvent::Display(parse(&json)?),
            "response" => return Ok(parse::<Response>(&json)?.body),
            "outcome" => return Err(parse::<Refusal>(&json)?.error),
            "error" => return Err(parse(&json)?),
            _ => continue,
        };
        let _ = events.send(event);
    }
}

async fn read_frame(client: &Client, reader: &mut (impl AsyncBufRead + Unpin)) -> Result<(String, Vec<u8>), Error> {
    let (mut header, mut json) = (String::new(), Vec::new());
    let stopped = || client.lost("it has stopped");
    (&mut *reader).take(MAX_HEADER).read_line(&mut header).await.map_err(|why| client.lost(why))?;
    let words = Vec::from_iter(header.strip_suffix('\n').ok_or_else(stopped)?.split(' '));
    let (Some(tag), Some(Ok(length))) = (words.first(), words.get(2).map(|word| word.parse::<u64>())) else {
        return Err(client.lost("it sent something that is not a frame"));
    };
    reader.take(length).read_to_end(&mut json).await.map_err(|why| client.lost(why))?;
    if json.len() as u64 == length { Ok(((*tag).to_owned(), json)) } else { Err(stopped()) }
}
