//! Runs random operations under load, and kills instances before and during them. No supervisor
//! runs, so an instance stays dead until a command repairs it.

use std::collections::BTreeSet;
use std::fs;

use fastrand::Rng;

use super::quick_start::CLIENTS;
use crate::support::load::during;
use crate::support::{Home, Instance, assert_has, succeeded};

struct Soak {
    home: Home,
    random: Rng,
}

impl Soak {
    fn new(seed: u64) -> Self {
        let home = Home::new();
        home.ok("init .");
        home.write("soak.sh", include_str!("soak.sh"));
        fs::create_dir(home.path("members")).unwrap();
        home.up(include_str!("soak.yaml"));
        Self { home, random: Rng::with_seed(seed) }
    }

    fn script(&self, arguments: &str) -> String {
        let mut command = self.home.program("sh");
        succeeded(command.arg("soak.sh").args(arguments.split(' ')).output().unwrap())
    }

    fn names(&self) -> Vec<String> {
        self.home.list("instance").into_iter().map(|it| Instance(it).name().into()).collect()
    }

    /// Returns the instances that are unhealthy according to their own hooks.
    fn unhealthy(&self) -> BTreeSet<String> {
        let healthy = self.script("healthy");
        self.names().into_iter().filter(|name| !healthy.lines().any(|it| it == name)).collect()
    }

    fn operation(&mut self, nth: usize) -> String {
        let (names, random) = (self.names(), &mut self.random);
        let name = &names[random.u32(..) as usize % names.len()];
        match random.u32(..12) {
            0..=2 => format!("role scale app {}", random.u32(2..=4)),
            3 | 4 => format!("instance replace {name}"),
            5 => format!("instance replace_all {}", ["app", "node"][random.usize(..2)]),
            6 => format!("up spec.yaml --yes --set release={nth}"),
            7 => format!("up spec.yaml --yes --set title=Book{nth}"),
            8 => format!("up spec.yaml --yes --set cluster_release={nth}"),
            9 => "environment rollback".into(),
            10 => "environment commit".into(),
            _ => "environment repair".into(),
        }
    }

    /// Kills an instance now, schedules a kill during the next command, or does neither, with equal
    /// probability. Returns the extra options that the command needs.
    fn arrange_death(&mut self) -> &'static str {
        let how = ["exits", "exits_for_good", "hangs"][self.random.usize(..3)];
        let death = format!("{} {how}", self.random.u16(..));
        self.home.write("countdown", "");
        match self.random.u32(..3) {
            0 => "",
            1 => {
                self.script(&format!("die {death}"));
                ""
            }
            // With one step at a time, each step begins clearly before or after the death.
            _ => {
                self.home.write("countdown", &format!("{} {death}\n", self.random.u32(..6)));
                " --parallelism 1"
            }
        }
    }

    /// Runs a command under load, checks that it did no harm, and returns whether it succeeded.
    fn run(&self, line: &str) -> bool {
        let (was_whole, deaths) = (self.unhealthy().is_empty(), self.home.read("deaths"));
        self.home.write("touched", "");
        let mut output = None;
        let failures = during(&self.home.endpoint(), &CLIENTS[3..5], || {
            output = self.home.command(line).output().ok();
        });
        let output = output.unwrap();
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let (unhealthy, touched) = (self.unhealthy(), self.home.read("touched"));
        println!("{line}: {}, with {unhealthy:?} down", output.status);

        assert!(
            matches!(output.status.code(), Some(0 | 1)) && !said.contains("bug in ancor"),
            "{said}"
        );
        assert_eq!(self.home.read("harm"), "", "{said}");
        if output.status.success() {
            assert!(touched.lines().all(|it| !unhealthy.contains(it)), "{said}");
        } else {
            println!("  {}", said.lines().rfind(|it| it.starts_with("error")).unwrap_or(&said));
        }
        // The plan warns of cut connections when the only balancer's public address moves.
        let cuts = said.contains("open connections to that address are cut");
        if was_whole && !cuts && deaths == self.home.read("deaths") {
            assert_eq!(failures, [""; 0], "{said}");
        }
        output.status.success()
    }

    /// Recovers using only the commands that the errors and the manual suggest, and no waiver.
    fn recover(&self) {
        self.home.write("countdown", "");
        for _ in 0..3 {
            if self.run("up spec.yaml --yes") {
                assert_eq!((self.unhealthy(), self.home.drift()), (BTreeSet::new(), vec![]));
                return;
            }
            let replaced = self.unhealthy().into_iter().map(|it| format!("instance replace {it}"));
            for line in replaced.chain(["environment repair".into()]) {
                self.run(&line);
            }
        }
        panic!("no command gets out of this:\n{}", self.home.ok("instance list"));
    }

    fn go_through(mut self, operations: usize) -> Self {
        let mut successes = 0;
        for nth in 1..=operations {
            let line = self.operation(nth) + self.arrange_death();
            successes += usize::from(self.run(&line));
            if self.random.u32(..4) == 0 || nth == operations {
                self.recover();
            }
        }
        let deaths = self.home.read("deaths").lines().count();
        println!("{successes} of {operations} operations have succeeded, among {deaths} deaths");
        assert!(successes > 0 && deaths > 0);
        self
    }
}

#[test]
fn ten_random_operations_among_deaths_do_no_harm() {
    let home = Soak::new(1).go_through(10).home;

    // Control: the hooks do detect a step that breaks a quorum.
    let nodes = home.instances("node");
    succeeded(home.exec(&nodes[0], "touch hung"));
    succeeded(home.exec(&nodes[1], "sh $HOME/soak.sh drain"));
    assert_has(&home.read("harm"), &["drain node-"]);
}

mod extended {
    #[test]
    #[ignore = "takes about half an hour; run it with `tests/run local -- two_hundred`"]
    fn two_hundred_random_operations_among_deaths_do_no_harm() {
        super::Soak::new(2).go_through(200);
    }
}
