//! A Bloom filter whose bits for one hash share a cache line, and that can give up memory for precision.

type Block = [u32; 8];

/// With this many, about one absent hash in 800 passes.
const BITS_A_HASH: usize = 16;

pub(super) struct Filter(Vec<Block>);

#[inline(always)]
fn bits(hash: u64) -> Block {
    let spread = (hash ^ hash >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    std::array::from_fn(|word| 1 << (spread >> (24 + 5 * word) & 31))
}

impl Filter {
    pub fn new(hashes: usize, most_bytes: usize) -> Filter {
        let blocks = ((hashes * BITS_A_HASH / 8).min(most_bytes) / size_of::<Block>()).max(1);
        // So that it can be halved down to a few blocks.
        Filter(vec![Block::default(); blocks.next_multiple_of(1 << blocks.ilog2().saturating_sub(3))])
    }

    /// It rises with the hash, so sorted hashes fill the filter in one sweep.
    #[inline(always)]
    fn place(&self, hash: u64) -> usize {
        ((u128::from(hash) * self.0.len() as u128) >> 64) as usize
    }

    #[inline]
    pub fn insert(&mut self, hash: u64) {
        let place = self.place(hash);
        self.0[place].iter_mut().zip(bits(hash)).for_each(|(word, bit)| *word |= bit);
    }

    #[inline]
    pub fn prefetch(&self, hash: u64) {
        crate::index::prefetch(self.0.as_ptr().wrapping_add(self.place(hash)));
    }

    #[inline]
    pub fn may_have(&self, hash: u64) -> bool {
        self.0[self.place(hash)].iter().zip(bits(hash)).fold(0, |lacking, (word, bit)| lacking | bit & !word) == 0
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.0[..])
    }

    /// Says whether it could.
    pub fn halve(&mut self) -> bool {
        let (pairs, []) = self.0.as_chunks::<2>() else { return false };
        self.0 = pairs.iter().map(|[left, right]| std::array::from_fn(|word| left[word] | right[word])).collect();
        true
    }
}
