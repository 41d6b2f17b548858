//! `SYMFUSE_ARCHS`, which names the GPUs to build for.

use crate::{Arch, Error};

/// Those of `archs` that the GPUs in `list` need: for each GPU, the newest that it can run.
pub(crate) fn needed(archs: &[Arch], list: &str) -> Result<Vec<Arch>, Error> {
    let list = list.to_lowercase();
    let names = Vec::from_iter(list.split([',', ';']).flat_map(str::split_whitespace));
    if names == ["none"] {
        return Ok(Vec::new());
    }
    let gpus = names.iter().map(|&name| capability(name).ok_or_else(|| Error::UnknownGpu(name.to_owned())));
    let gpus = gpus.collect::<Result<Vec<_>, _>>()?;
    let newest = |gpu| archs.iter().filter(|arch| arch.runs_on(gpu)).max();
    let is_needed = |arch| gpus.is_empty() || gpus.iter().any(|&gpu| newest(gpu) == Some(arch));
    Ok(Arch::ALL.iter().filter(|&arch| archs.contains(arch) && is_needed(arch)).copied().collect())
}

/// Reads the spellings of nvcc, nvidia-smi, CMake and PyTorch.
fn capability(name: &str) -> Option<(u32, u32)> {
    let number = name.trim_start_matches("sm_").trim_end_matches("+ptx").trim_end_matches(['a', 'f']);
    let (major, minor) = number.split_once('.').or_else(|| number.split_at_checked(number.len().checked_sub(1)?))?;
    Some((major.parse().ok()?, minor.parse().ok()?)).filter(|gpu| matches!(gpu, (3..30, 0..10)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Arch::{Sm80, Sm90, Sm100f};

    #[test]
    fn each_gpu_gets_the_newest_architecture_that_it_can_run() {
        let cases: [(&[&str], &[Arch]); 5] = [
            (&["sm_90", "90", "9.0", "SM_90a", " 9.0+PTX\n", "12.0", "120", "9.0,9.0", "7.5,9.0"], &[Sm90]),
            (&["8.6,9.0", "90 89", "sm_80; sm_90"], &[Sm80, Sm90]),
            (&["sm_100f", "100", "10.3"], &[Sm100f]),
            (&["none", "7.5"], &[]),
            (&["", " "], Arch::ALL),
        ];
        for (lists, archs) in cases {
            lists.iter().for_each(|list| assert_eq!(needed(Arch::ALL, list).unwrap(), archs, "{list}"));
        }
        assert_eq!(needed(&[Sm80, Sm90], "10.0").unwrap(), [Sm90]);
    }

    #[test]
    fn a_bad_name_is_quoted() {
        for name in ["h100", "9", "10", "900", "9.", "9.0.1", "sm_", "none", "é"] {
            let message = needed(Arch::ALL, &format!("8.0,{name}")).unwrap_err().to_string();
            assert!(message.contains("SYMFUSE_ARCHS") && message.contains(&format!("`{name}`")), "{message}");
        }
    }
}
