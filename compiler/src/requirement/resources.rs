//! What an instance needs of its machine, and sizes such as `10GiB`.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The minimum resources that an instance's machine must have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Needs {
    pub cpu: Option<u32>,
    pub memory: Option<Size>,
    pub disk: Option<Size>,
}

impl Needs {
    /// The needs of a cloud server if the spec sets none. Puppet does not run with less.
    pub const FALLBACK: Self =
        Self { cpu: Some(1), memory: Some(Size(1 << 30)), disk: Some(Size(10 << 30)) };

    pub fn or(self, other: Self) -> Self {
        Self {
            cpu: self.cpu.or(other.cpu),
            memory: self.memory.or(other.memory),
            disk: self.disk.or(other.disk),
        }
    }

    /// A resource that the machine does not report is assumed to be sufficient.
    pub fn are_met_by(self, has: Self) -> bool {
        (has.cpu.is_none() || has.cpu >= self.cpu)
            && (has.memory.is_none() || has.memory >= self.memory)
            && (has.disk.is_none() || has.disk >= self.disk)
    }

    /// The cores, the bytes of memory and the bytes of disk, with `unset` for one that is not set.
    pub fn amounts(self, unset: i64) -> [i64; 3] {
        let amounts =
            [self.cpu.map(u64::from), self.memory.map(|it| it.0), self.disk.map(|it| it.0)];
        amounts.map(|it| it.map_or(unset, |it| it as i64))
    }

    /// The opposite of [`Needs::amounts`].
    pub fn from_amounts([cpu, memory, disk]: [i64; 3]) -> Self {
        let size = |it: i64| Some(Size(it.max(0) as u64));
        Self { cpu: Some(cpu.max(0) as u32), memory: size(memory), disk: size(disk) }
    }

    /// What is left of these resources after `amounts`. An unset resource stays unset.
    pub fn less(self, amounts: [i64; 3]) -> Self {
        let left =
            Self::from_amounts(std::array::from_fn(|nth| self.amounts(0)[nth] - amounts[nth]));
        let Self { cpu, memory, disk } = self;
        Self { cpu: cpu.and(left.cpu), memory: memory.and(left.memory), disk: disk.and(left.disk) }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl fmt::Display for Needs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            self.cpu.map(|it| format!("cpu: {it}")),
            self.memory.map(|it| format!("memory: {it}")),
            self.disk.map(|it| format!("disk: {it}")),
        ];
        write!(f, "{{ {} }}", parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}

/// A role's `placement`, which says what hosts of a `static` site may run its instances.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostRules {
    /// The labels that a host must have.
    pub labels: BTreeMap<String, String>,
    /// Whether each instance has its host to itself.
    pub alone: bool,
}

impl HostRules {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// Returns the first label that a host with `labels` lacks.
    pub fn missing_label(&self, labels: &BTreeMap<String, String>) -> Option<(&String, &String)> {
        self.labels.iter().find(|(key, value)| labels.get(*key) != Some(value))
    }
}

/// A size in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub struct Size(pub u64);

impl Size {
    const UNITS: [(&str, u64); 8] = [
        ("TiB", 1 << 40),
        ("GiB", 1 << 30),
        ("MiB", 1 << 20),
        ("KiB", 1 << 10),
        ("TB", 1_000_000_000_000),
        ("GB", 1_000_000_000),
        ("MB", 1_000_000),
        ("kB", 1_000),
    ];

    /// The size in GiB, rounded up.
    pub fn gibibytes(self) -> u64 {
        self.0.div_ceil(1 << 30)
    }

    /// Parses `10GiB` or `1.5 GB`, ignoring case. `10G` and `10Gi` both mean `10GiB`.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (number, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic())?);
        let unit = unit.trim().to_ascii_lowercase();
        let (_, factor) =
            Self::UNITS.iter().find(|it| it.0.to_ascii_lowercase().starts_with(&unit))?;
        let bytes = number.trim().parse::<f64>().ok()? * *factor as f64;
        (1.0..=(1_u64 << 53) as f64).contains(&bytes).then(|| Self(bytes.round() as u64))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let whole = Self::UNITS.into_iter().filter(|(_, factor)| self.0.is_multiple_of(*factor));
        let (unit, factor) = whole.max_by_key(|(_, factor)| *factor).unwrap_or(("B", 1));
        write!(f, "{}{unit}", self.0 / factor)
    }
}
