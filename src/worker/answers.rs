//! Gathers the shards' answers to a read, and makes the trainer's reply of them.

use std::sync::Arc;

use smallvec::smallvec;

use super::call_table::{Assembly, Progress};
use super::context::Context;
use super::tables::Tables;
use crate::number::Dtype;
use crate::observe::Event;
use crate::payload::Data;
use crate::protocol::{Answers, CallId, Changes, Reply, Rows};
use crate::settings::TableSpec;

pub(super) fn on_answer(
    call: CallId,
    part: usize,
    (data, ids): (Option<Data>, Option<Box<Data>>),
    tables: &mut Tables,
    cx: &mut Context<'_>,
) {
    let Some(Progress::Read(read)) = cx.calls.table.progress(call) else {
        return cx.assert_forgotten(call);
    };
    if let Assembly::Open(scale, _) = read.then {
        let size = data.iter().chain(ids.as_deref()).map(Data::size).sum();
        read.bytes = read.bytes.saturating_add(scale.of(size));
        if read.answers.len() == read.missing as usize {
            read.answers.extend(read.answers.clone());
        }
        let shards = read.answers.len() / 2;
        if let Some(ids) = ids {
            read.answers[shards + part] = *ids;
        }
    }
    if let Some(data) = data {
        read.answers[part] = data;
    }
    read.missing -= 1;
    if read.missing == 0
        && let Progress::Read(read) = cx.calls.table.complete(call)
    {
        cx.note(Event::Received(read.bytes));
        let reply = match read.then {
            Assembly::AsTheyAre | Assembly::Open(_, None) => Reply::Answers(read.answers),
            Assembly::Join(groups) => Reply::Answers(smallvec![groups.join(&read.answers)]),
            Assembly::Open(_, Some(refresh)) => {
                let table = &mut tables.opened[refresh.table];
                let mut changes = changes(&read.answers, &table.spec);
                if cx.settings.replays() {
                    // The first answers have all rows.
                    let cells = &read.answers[..read.answers.len() / 2];
                    let mirror = table.mirror.get_or_insert_with(|| Box::new(Data::join(cells)));
                    changes.write_to(mirror.bytes_mut(), table.spec.row_size());
                    if refresh.is_first_of_round {
                        changes.parts = vec![(Rows::From(0), Data::clone(mirror))];
                    }
                }
                Reply::Changes(Arc::new(changes))
            }
        };
        cx.reply(call, reply);
    }
}

fn changes(answers: &Answers, spec: &TableSpec) -> Changes {
    let (cells, ids) = answers.split_at(answers.len() / 2);
    let mut changes = Changes { moved: 0, parts: Vec::new() };
    for (shard, (cells, ids)) in cells.iter().zip(ids).enumerate() {
        // A shard that sends all its rows leaves the ids as they were before any answer.
        let (own, is_listed) = (spec.rows_of(shard), ids.dtype() != Dtype::U8);
        changes.moved += if is_listed { ids.len() } else { own.len() };
        let rows = if is_listed { Rows::Listed(ids.clone()) } else { Rows::From(own.start) };
        changes.parts.push((rows, cells.clone()));
    }
    changes
}
