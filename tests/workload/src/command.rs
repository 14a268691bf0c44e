//! A command's words, and its answer.
#![forbid(unsafe_code)]

use std::io;
use std::str::{FromStr, SplitWhitespace};

use serde_json::{Value, json};

pub type Result<T> = std::result::Result<T, Failure>;
pub type Reply = Result<Value>;

pub fn done() -> Reply {
    Ok(json!({}))
}

pub enum Failure {
    /// The driver said no, which is often what a test wants to see.
    Refused { call: &'static str, code: i32 },
    /// The command could not be tried.
    Fault(String),
}

impl Failure {
    pub fn fault(message: impl ToString) -> Self {
        Self::Fault(message.to_string())
    }

    pub fn into_json(self) -> Value {
        match self {
            Self::Refused { call, code } => json!({"error": code, "call": call}),
            Self::Fault(message) => json!({"fault": message}),
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::fault(error)
    }
}

pub struct Args<'a>(SplitWhitespace<'a>);

impl<'a> Args<'a> {
    pub fn new(line: &'a str) -> Self {
        Self(line.split_whitespace())
    }

    pub fn word(&mut self) -> Result<&'a str> {
        self.0.next().ok_or_else(|| Failure::fault("the command needs another argument"))
    }

    pub fn next<T: FromStr>(&mut self) -> Result<T> {
        let word = self.word()?;
        word.parse().map_err(|_| Failure::fault(format!("{word:?} is not a {}", std::any::type_name::<T>())))
    }

    pub fn rest(&mut self) -> Vec<&'a str> {
        self.0.by_ref().collect()
    }
}
