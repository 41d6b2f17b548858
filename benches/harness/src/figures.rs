//! Means and sizes.

pub fn geometric_mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value.ln(), count + 1.0));
    (sum / count).exp()
}

/// NaN if any is, so that a missing measurement shows.
pub fn least(values: impl IntoIterator<Item = f64>) -> f64 {
    let lesser = |least: f64, value: f64| if value < least || value.is_nan() { value } else { least };
    values.into_iter().reduce(lesser).unwrap_or(f64::NAN)
}

/// In the largest binary unit that fits. It has as many decimals as it needs, unless told.
pub fn size_label(bytes: f64, decimals: Option<usize>) -> String {
    let power = (bytes.log2() / 10.0).clamp(0.0, 5.0) as usize;
    let (value, unit) = (bytes / 1024f64.powi(power as i32), ["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]);
    decimals.map_or_else(|| format!("{value} {unit}"), |decimals| format!("{value:.decimals$} {unit}"))
}
