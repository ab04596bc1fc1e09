//! Users' files, through the `trainyard` program: reading data, saving models and predicting.
#![cfg(feature = "cli")]

mod classes;
mod common;
mod decimal_marks;
mod libsvm;
mod models;
mod outputs;
mod predictions;
mod release;
mod row_numbers;
mod tables;
