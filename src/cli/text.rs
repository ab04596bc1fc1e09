//! Tables and lists of topics, for the terminal and for a report.

use std::fmt;

use comfy_table::{CellAlignment, Table, presets};
use trainyard::report::Report;

/// A table with a row for each item, which is built a column at a time.
pub struct TextTable<'a, T> {
    items: &'a [T],
    headers: Vec<String>,
    rows: Vec<Vec<String>>,
}

impl<'a, T> TextTable<'a, T> {
    pub fn new(items: &'a [T]) -> Self {
        Self { items, headers: Vec::new(), rows: vec![Vec::new(); items.len()] }
    }

    pub fn add<C: ToString>(&mut self, header: &str, mut cell: impl FnMut(&T) -> C) {
        self.headers.push(header.to_owned());
        for (row, item) in self.rows.iter_mut().zip(self.items) {
            row.push(cell(item).to_string());
        }
    }

    pub fn add_to(&self, report: Report) -> Report {
        report.table(&self.headers, &self.rows)
    }
}

/// The first column is set to the left, and the others to the right.
impl<T> fmt::Display for TextTable<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut table = Table::new();
        table.load_style(presets::NOTHING).set_header(&self.headers).add_rows(&self.rows);
        for (index, column) in table.column_iter_mut().enumerate() {
            column.set_padding((if index == 0 { 0 } else { 2 }, 0));
            if index > 0 {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        table.fmt(f)
    }
}

/// Each topic's lines are indented, with its name before the first.
pub fn topics<const N: usize>(topics: [(&str, String); N]) -> String {
    let indented = |lines: String| lines.trim_end().replace('\n', "\n          ");
    topics.map(|(name, lines)| format!("{name:<10}{}", indented(lines))).join("\n")
}
