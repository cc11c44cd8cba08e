//! Random numbers that depend on nothing but the seed.

use xxhash_rust::xxh3::xxh3_64_with_seed;

pub(crate) type Uuid = [u8; 36];

pub(crate) struct Dice {
    seed: u64,
    throws: u64,
}

impl Dice {
    /// Dice of different `purpose` are independent, so a change of one rate leaves the events as they were.
    pub fn new(seed: u64, purpose: &str) -> Dice {
        Dice { seed: xxh3_64_with_seed(purpose.as_bytes(), seed), throws: 0 }
    }

    fn throw(&mut self) -> u64 {
        self.throws += 1;
        xxh3_64_with_seed(&self.throws.to_le_bytes(), self.seed)
    }

    pub fn below(&mut self, bound: u64) -> u64 {
        ((u128::from(self.throw()) * u128::from(bound)) >> 64) as u64
    }

    /// Above 0, and at most 1.
    pub fn fraction(&mut self) -> f64 {
        ((self.throw() >> 11) + 1) as f64 / (1u64 << 53) as f64
    }

    pub fn chance(&mut self, rate: f64) -> bool {
        self.fraction() <= rate
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }

    /// Letters, which compress no better than words.
    pub fn text(&mut self, length: usize) -> String {
        let letters = std::iter::repeat_with(|| self.throw().to_le_bytes()).flatten();
        letters.take(length).map(|byte| char::from(b'a' + byte % 26)).collect()
    }

    pub fn uuid(&mut self) -> Uuid {
        let mut bits = u128::from(self.throw()) << 64 | u128::from(self.throw());
        std::array::from_fn(|position| match position {
            8 | 13 | 18 | 23 => b'-',
            _ => {
                bits = bits.rotate_left(4);
                b"0123456789abcdef"[bits as usize % 16]
            }
        })
    }
}
