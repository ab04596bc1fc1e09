//! Training one model on a cluster: the job, the classifier and the five strategies.

#[cfg(feature = "mpi")]
pub mod agreement;
pub mod job;
pub mod monitor;
pub mod network;
mod part;
mod replica;
mod rounds;
pub mod run;
pub mod scenario;
pub mod settings;
pub mod softmax;
pub mod strategy;
pub mod trainer;
