//! The requests of other GPU-sharing tools, read with those tools' meaning.

use gpuslice_region::MAX_GPUS;

use gpuslice_model::Result;
use gpuslice_model::level::Level;
use gpuslice_model::request::{Device, Devices, Memory, Names, PerGpu, Priority, Request, bad_value, size};
use gpuslice_model::request::{decimal, whole};
use gpuslice_model::units::{Bytes, NvmlIndex, Percent};

/// Reads the variables of HAMi, Volcano, Koordinator, Aliyun's gpushare and KAI.
pub fn from_variables(variables: &Names) -> Result<Request> {
    let [hami, aliyun, kai] = of_each_tool(variables)?;
    Ok(hami.or(&aliyun).or(&kai))
}

/// The same variables as one request for each tool, the strongest first.
pub fn of_each_tool(variables: &Names) -> Result<[Request; 3]> {
    Ok([Request { priority: hami_priority(variables)?, ..hami(variables)? }, aliyun(variables)?, kai(variables)?])
}

/// For each tool's names, whether they say how much of a GPU is wanted, or else why they cannot be read. Such names are
/// common words, which a container with no GPU may use for something else.
pub fn claims(annotations: &Names, variables: &Names, container: Option<&str>) -> [Result<bool>; 4] {
    [from_annotations(annotations, container), hami(variables), aliyun(variables), kai(variables)]
        .map(|request| request.map(|request| request.claims_a_gpu()))
}

/// Reads KAI's annotations, if they are meant for the container of this name.
pub fn from_annotations(annotations: &Names, container: Option<&str>) -> Result<Request> {
    let meant_for = annotations.get("gpu-fraction-container-name");
    if meant_for.zip(container).is_some_and(|(meant, this)| meant != this) {
        return Ok(Request::default());
    }
    let mib = |text: &str| whole(text, 1, u64::MAX).map(Bytes::mib).ok_or("write a whole number of MiB, such as 4096");
    let memory = read(annotations, "gpu-memory", mib)?.map(Memory::Size);
    Ok(only_memory(memory.or(read(annotations, "gpu-fraction", fraction)?)))
}

/// HAMi's `LIBCUDA_LOG_LEVEL`. Its default, 2, and the level below it both mean warnings.
pub fn log_level(variables: &Names) -> Option<Level> {
    Some(match whole(variables.get("LIBCUDA_LOG_LEVEL")?, 0, u32::MAX)? {
        0 => Level::Error,
        1 | 2 => Level::Warn,
        3 => Level::Info,
        _ => Level::Debug,
    })
}

/// Whether an entry of a preload list is HAMi's own limiter.
pub fn is_hami_limiter(library: &str) -> bool {
    library.rsplit('/').next().is_some_and(|name| name.starts_with("libvgpu.so"))
}

/// `LD_PRELOAD` less HAMi's limiter, if it has that.
pub fn preload_without_hami(variables: &Names) -> Option<String> {
    let preloads = variables.get("LD_PRELOAD")?.split([' ', ':']);
    let (hami, others): (Vec<&str>, Vec<&str>) = preloads.partition(|library| is_hami_limiter(library));
    (!hami.is_empty()).then(|| others.join(":"))
}

fn hami(variables: &Names) -> Result<Request> {
    let memory = numbered(variables, "CUDA_DEVICE_MEMORY_LIMIT", Memory::Unlimited, |text| {
        match whole(text, 0, u64::MAX).map(Bytes).or_else(|| size(text).ok()) {
            Some(Bytes(0)) => Ok(Memory::Unlimited),
            Some(size) => Ok(Memory::Size(size)),
            None => Err("write a number of bytes, or a size such as 3000m or 4g"),
        }
    })?;
    let compute = numbered(variables, "CUDA_DEVICE_SM_LIMIT", Percent(100), |text| match whole(text, 0, 100) {
        Some(0) => Ok(Percent(100)),
        Some(percent) => Ok(Percent(percent)),
        None => Err("write a whole percentage from 0 to 100"),
    })?;
    let policy = variables.get("GPU_CORE_UTILIZATION_POLICY").map(|policy| policy.trim().to_ascii_lowercase());
    Ok(Request {
        memory,
        compute: compute.filter(|_| policy.as_deref() != Some("disable")),
        cap_only_when_shared: policy.as_deref() != Some("force"),
        ..Request::default()
    })
}

fn hami_priority(variables: &Names) -> Result<Option<Priority>> {
    read(variables, "CUDA_TASK_PRIORITY", |text| match whole(text, 0, u32::MAX) {
        Some(0) => Ok(Priority::High),
        Some(1) => Ok(Priority::Normal),
        Some(_) => Ok(Priority::Low),
        None => Err("write 0 for high, or 1 for normal"),
    })
}

fn kai(variables: &Names) -> Result<Request> {
    read(variables, "GPU_PORTION", fraction).map(only_memory)
}

fn aliyun(variables: &Names) -> Result<Request> {
    const WANTED: &str = "ALIYUN_COM_GPU_MEM_CONTAINER";
    let number = |text: &str| whole(text, 0, u32::MAX).ok_or("write a whole number; -1 means that no GPU was found");
    let Some(units) = read(variables, WANTED, number)?.filter(|&units| units > 0) else {
        return Ok(Request::default());
    };
    let Some(of) = read(variables, "ALIYUN_COM_GPU_MEM_DEV", number)?.filter(|&of| of >= units) else {
        return Err(bad_value(WANTED, &units.to_string(), "set ALIYUN_COM_GPU_MEM_DEV, the card's units, no lower"));
    };
    let index = read(variables, "ALIYUN_COM_GPU_MEM_IDX", number)?;
    Ok(Request {
        devices: index.map(|index| Devices::Listed(vec![Device::Index(NvmlIndex(index))])),
        ..only_memory(Some(Memory::Part(units.into(), of.into())))
    })
}

fn only_memory(memory: Option<Memory>) -> Request {
    Request { memory: memory.map(PerGpu::all), ..Request::default() }
}

fn fraction(text: &str) -> Result<Memory, &'static str> {
    match decimal(text.trim()) {
        Some((digits, scale)) if (1..=scale).contains(&digits) => Ok(Memory::Part(digits, scale)),
        _ => Err("write a fraction of the card above 0 and at most 1, such as 0.25"),
    }
}

/// Reads `NAME` and `NAME_0`, `NAME_1`, ... As in HAMi, a numbered value of `none` yields to the plain one.
fn numbered<T: Copy + PartialEq>(
    variables: &Names,
    name: &str,
    none: T,
    parse: impl Fn(&str) -> Result<T, &'static str>,
) -> Result<Option<PerGpu<T>>> {
    let rest = read(variables, name, &parse)?;
    let mut listed = Vec::new();
    for position in 0..MAX_GPUS {
        if let Some(value) = read(variables, &format!("{name}_{position}"), &parse)? {
            listed.resize(position, None);
            listed.push(Some(if value == none { rest.unwrap_or(none) } else { value }));
        }
    }
    let limits = listed.iter().chain([&rest]).flatten().any(|&value| value != none);
    Ok(limits.then_some(PerGpu { listed, rest }))
}

/// An empty value is an absent one, as it is to those tools.
fn read<T>(names: &Names, name: &str, parse: impl Fn(&str) -> Result<T, &'static str>) -> Result<Option<T>> {
    let text = names.get(name).filter(|text| !text.trim().is_empty());
    text.map(|text| parse(text).map_err(|why| bad_value(name, text, why))).transpose()
}

#[cfg(test)]
mod tests {
    use gpuslice_model::testing::names;

    use super::*;

    /// On a card of 16 GiB.
    fn limit(request: &Request, gpu: usize) -> Option<Bytes> {
        request.memory_at(gpu)?.on(Bytes::gib(16))
    }

    #[test]
    fn hamis_numbered_limits_beat_its_plain_one() {
        let variables = [("CUDA_DEVICE_MEMORY_LIMIT", "1073741824"), ("CUDA_DEVICE_MEMORY_LIMIT_1", "3000m")];
        let request = from_variables(&names(&variables)).unwrap();
        assert_eq!([0, 1].map(|gpu| limit(&request, gpu)), [Some(Bytes::gib(1)), Some(Bytes::mib(3000))]);
    }

    #[test]
    fn hamis_zeros_ask_for_nothing() {
        for cap in ["0", "100"] {
            let variables = [("CUDA_DEVICE_MEMORY_LIMIT_0", "0m"), ("CUDA_DEVICE_SM_LIMIT", cap)];
            assert!(!from_variables(&names(&variables)).unwrap().asks());
        }
    }

    #[test]
    fn hamis_policy_says_when_its_cap_applies() {
        let cap = |policy| {
            let variables = [("CUDA_DEVICE_SM_LIMIT", "30"), ("GPU_CORE_UTILIZATION_POLICY", policy)];
            let request = from_variables(&names(&variables)).unwrap();
            request.compute_at(0).map(|cap| (cap.0, request.cap_only_when_shared))
        };
        assert_eq!(["FORCE", "default", "disable"].map(cap), [Some((30, false)), Some((30, true)), None]);
    }

    #[test]
    fn aliyuns_units_are_a_part_of_its_card() {
        let variables = |index| {
            names(&[
                ("ALIYUN_COM_GPU_MEM_IDX", index),
                ("ALIYUN_COM_GPU_MEM_CONTAINER", "3"),
                ("ALIYUN_COM_GPU_MEM_DEV", "12"),
            ])
        };
        let request = from_variables(&variables("1")).unwrap();
        assert_eq!(limit(&request, 0), Some(Bytes::gib(4)));
        assert_eq!(request.devices, Some(Devices::Listed(vec![Device::Index(NvmlIndex(1))])));
        assert!(from_variables(&variables("-1")).is_err());
    }

    #[test]
    fn kais_annotations_are_for_the_container_that_they_name() {
        let annotations = names(&[("gpu-fraction", "0.5"), ("gpu-fraction-container-name", "app")]);
        let of = |container| limit(&from_annotations(&annotations, Some(container)).unwrap(), 0);
        assert_eq!((of("app"), of("sidecar")), (Some(Bytes::gib(8)), None));
    }
}
