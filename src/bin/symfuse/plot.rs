//! Plots of time against size, as SVG.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

/// Colours that stay apart for colour-blind readers.
pub const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];
pub const FONT: &str = "sans-serif";

pub type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// One line: bytes and microseconds.
pub struct Series {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

pub fn size_label(bytes: f64) -> String {
    let power = (bytes.log2() / 10.0).clamp(0.0, 3.0) as usize;
    format!("{} {}", bytes / 1024f64.powi(power as i32), ["B", "KiB", "MiB", "GiB"][power])
}

/// The text of a picture that `draw` fills, under a title.
pub fn svg(title: &str, size: (u32, u32), draw: impl FnOnce(&Area<'_>) -> Result<()>) -> Result<String> {
    let mut text = String::new();
    {
        let picture = SVGBackend::with_string(&mut text, size).into_drawing_area();
        picture.fill(&WHITE)?;
        draw(&picture.titled(title, (FONT, 19))?)?;
        picture.present()?;
    }
    Ok(text)
}

/// Both axes are logarithmic, so empty messages are left out.
pub fn times(area: &Area<'_>, caption: &str, lines: &[Series]) -> Result<()> {
    let drawable = |line: &Series| {
        line.points.iter().copied().filter(|&(bytes, micros)| bytes > 0.0 && micros > 0.0).collect::<Vec<_>>()
    };
    let span = |value: fn((f64, f64)) -> f64| {
        let values = || lines.iter().flat_map(drawable).map(value);
        values().reduce(f64::min).unwrap_or(1.0) / 1.5..values().reduce(f64::max).unwrap_or(1.0) * 1.5
    };
    let mut chart = ChartBuilder::on(area)
        .caption(caption, (FONT, 17))
        .margin(12)
        .x_label_area_size(26)
        .y_label_area_size(56)
        .build_cartesian_2d(span(|point| point.0).log_scale().base(2.0), span(|point| point.1).log_scale())?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.12))
        .label_style((FONT, 14))
        .x_labels(5)
        .x_label_formatter(&|&bytes| size_label(bytes.round()))
        .y_label_formatter(&|micros| format!("{}", (micros * 100.0).round() / 100.0))
        .y_desc("µs per call")
        .draw()?;
    for (line, &colour) in lines.iter().zip(COLOURS.iter().cycle()) {
        let style = colour.filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(drawable(line), style).point_size(2))?
            .label(&line.name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
    }
    Ok(chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font((FONT, 14))
        .background_style(WHITE.mix(0.8))
        .draw()?)
}
