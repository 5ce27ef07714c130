//! Runs the binary in a pseudo-terminal, and reads its screen through a terminal emulator.

use std::{
    io::{Read, Write},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use portable_pty::{Child, CommandBuilder, PtyPair, PtySize, native_pty_system};

use super::{BINARY, Project, WAIT_TIMEOUT, wait_for, wait_until};

const ROWS: u16 = 44;
const COLUMNS: u16 = 160;

struct Emulator {
    parser: vt100::Parser,
    /// Every frame that has been on the screen, however briefly.
    frames: Vec<String>,
    bytes: Vec<u8>,
}

pub struct Terminal {
    pty: PtyPair,
    child: Box<dyn Child + Send + Sync>,
    keyboard: Box<dyn Write + Send>,
    emulator: Arc<Mutex<Emulator>>,
    settings: String,
}

impl Terminal {
    /// Starts trueup. Its temporary files go into the project's outer folder, so that they are
    /// cleaned up with it.
    pub fn open(project: &Project, arguments: &[&str], env: &[(&str, &str)]) -> Self {
        Self::running(BINARY, project, arguments, env)
    }

    /// Starts a program, isolated from the settings of the user who runs the tests.
    pub fn running(
        program: &str,
        project: &Project,
        arguments: &[&str],
        env: &[(&str, &str)],
    ) -> Self {
        let pty = native_pty_system()
            .openpty(PtySize { rows: ROWS, cols: COLUMNS, ..PtySize::default() })
            .unwrap();
        let settings = format!("{:?}", pty.master.get_termios().unwrap());
        let mut command = CommandBuilder::new(program);
        command.args(arguments);
        command.cwd(&project.root);
        command.env("TMPDIR", project.outer());
        command.env("XDG_CONFIG_HOME", project.outer());
        command.env_remove("TRUEUP_CONFIG");
        command.env_remove("NO_COLOR");
        for (name, value) in [("TERM", "xterm-256color"), ("RUST_BACKTRACE", "0")].iter().chain(env)
        {
            command.env(name, value);
        }
        let child = pty.slave.spawn_command(command).unwrap();
        let emulator = Arc::new(Mutex::new(Emulator {
            parser: new_parser(),
            frames: Vec::new(),
            bytes: Vec::new(),
        }));
        let (mut output, shared) = (pty.master.try_clone_reader().unwrap(), emulator.clone());
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(count @ 1..) = output.read(&mut bytes) {
                let mut emulator = shared.lock();
                emulator.parser.process(&bytes[..count]);
                emulator.bytes.extend(&bytes[..count]);
                let frame = emulator.parser.screen().contents();
                emulator.frames.push(frame);
            }
        });
        Self { keyboard: pty.master.take_writer().unwrap(), pty, child, emulator, settings }
    }

    pub fn pid(&self) -> i32 {
        self.child.process_id().unwrap().cast_signed()
    }

    pub fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).and_then(|()| self.keyboard.flush()).unwrap();
    }

    pub fn screen(&self) -> String {
        self.emulator.lock().parser.screen().contents()
    }

    /// Returns the frames since the last call.
    pub fn frames(&self) -> Vec<String> {
        std::mem::take(&mut self.emulator.lock().frames)
    }

    /// Returns all of the program's output, including escape sequences.
    pub fn sent(&self) -> String {
        String::from_utf8_lossy(&self.emulator.lock().bytes).into_owned()
    }

    pub fn resize(&self, rows: u16, cols: u16) {
        self.emulator
            .lock()
            .parser
            .screen_mut()
            .set_size(rows.try_into().unwrap(), cols.try_into().unwrap());
        self.pty.master.resize(PtySize { rows, cols, ..PtySize::default() }).unwrap();
    }

    /// Waits for a line that contains all `parts` in order, and returns it.
    #[track_caller]
    pub fn shows(&self, parts: &[&str]) -> String {
        let has_parts = |line: &&str| {
            parts.iter().try_fold(*line, |rest, part| Some(rest.split_once(part)?.1)).is_some()
        };
        let deadline = Instant::now() + WAIT_TIMEOUT;
        loop {
            let screen = self.screen();
            if let Some(line) = screen.lines().find(has_parts) {
                return line.to_owned();
            }
            assert!(Instant::now() < deadline, "no line has {parts:?}:\n{screen}");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    #[track_caller]
    pub fn no_longer_shows(&self, text: &str) {
        wait_until(&format!("{text:?} has left the screen"), || !self.screen().contains(text));
    }

    /// Waits for the program to exit, and checks that it restored the terminal.
    #[track_caller]
    pub fn exit_code(&mut self) -> u32 {
        let status = wait_for("the program has ended", || self.child.try_wait().unwrap());
        assert_eq!(format!("{:?}", self.pty.master.get_termios().unwrap()), self.settings);
        wait_until("the screen is restored", || {
            let emulator = self.emulator.lock();
            let screen = emulator.parser.screen();
            !screen.alternate_screen()
                && !screen.hide_cursor()
                && !screen.bracketed_paste()
                && screen.mouse_protocol_mode() == vt100::MouseProtocolMode::None
        });
        status.exit_code()
    }
}

fn new_parser() -> vt100::Parser {
    vt100::Parser::new(ROWS.try_into().unwrap(), COLUMNS.try_into().unwrap(), 0)
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if self.child.try_wait().is_ok_and(|status| status.is_none()) {
            super::processes::signal(self.pid(), super::processes::Signal::KILL);
            let _ = self.child.wait();
        }
    }
}
