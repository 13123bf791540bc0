"""The Typst source of reproduction.pdf. All text arrives in content.json, so none is parsed as markup.

It is a module, so that the digests of the drawing stage cover it.
"""

TEMPLATE = r"""
#let data = json("content.json")
#let (dark, rust, pale) = (rgb("#333333"), rgb("#9c3d00"), rgb("#f2f2f2"))
#let fills = ("held": rgb("#cfe6f5"), "not held": rgb("#f8d9bd"))

#set document(title: data.title, date: none)
#set text(font: "DejaVu Sans", size: 9pt, lang: "en", region: "GB", ligatures: false)
#set page(
  paper: "a4",
  margin: (x: 16mm, top: 16mm, bottom: 18mm),
  footer: context {
    set text(7pt, dark)
    data.footer
    if data.simulated != "" { h(1em) + text(rust, weight: "bold")[SIMULATED DATA] }
    h(1fr)
    counter(page).display()
  },
)
#show heading.where(level: 1): set text(14pt)
#show heading.where(level: 2): set text(10.5pt)
#show heading: set block(above: 1.8em, below: 0.8em)
#set table(inset: (x: 3pt, y: 3pt), stroke: (_, y) => (
  bottom: if y == 0 { 0.6pt + dark } else { 0.3pt + luma(205) },
))
#set table.cell(breakable: false)
// A long word, such as a path, may break anywhere.
#show regex("\S{28,}"): word => word.text.clusters().join(h(0pt))

#let format-notes(notes) = for note in notes { block(above: 0.9em, text(7.5pt, dark, note)) }

#let format-table(part) = {
  set text(part.font_size * 1pt)
  set par(leading: 0.45em)
  table(
    columns: part.widths.map(width => width * 1pt),
    align: (x, y) => (if y == 0 { bottom } else { top }) + (if part.numeric.at(x) { right } else { left }),
    table.header(..part.headings.map(strong)),
    ..part.rows.flatten(),
  )
}

#let format-missing(reason) = block(fill: pale, inset: 7pt, radius: 2pt, width: 100%)[*Missing.* #reason]

#text(20pt, weight: "bold", data.title)

#data.subtitle

#if data.simulated != "" {
  block(stroke: 1pt + rust, inset: 8pt, radius: 2pt, width: 100%, text(rust, strong(data.simulated)))
}

= Summary

#grid(
  columns: (1fr,) * data.totals.len(),
  gutter: 6pt,
  ..data.totals.map(total => grid.cell(fill: fills.at(total.verdict, default: pale), inset: 8pt)[
    #text(18pt, weight: "bold", str(total.count)) \ #total.verdict
  ]),
)

#data.summary

#context {
  set text(8pt)
  table(
    columns: (auto, 1fr, auto, auto, auto),
    align: (left, left, left, left, right),
    inset: 4pt,
    table.header([*Item*], [*Title*], [*Status*], [*Its claims*], [*Page*]),
    ..data.items.map(item => {
      let target = label(item.name)
      let fill = if item.has_failed { fills.at("not held") }
      (
        link(target, item.number),
        link(target, item.title),
        item.status,
        table.cell(fill: fill, item.claims),
        link(target, str(locate(target).page())),
      )
    }).flatten(),
  )
}

#pagebreak()
= Verdicts

#format-notes(data.notes)

#for section in data.sections {
  heading(level: 2, section.title)
  format-table(section)
}

#pagebreak()
= Tables and figures

#for item in data.items {
  // A figure or a missing item stays on one page with its title. A table may continue on the next.
  let body = block(breakable: "tables" in item, above: 2em, width: 100%, {
    [#heading(level: 2, item.number + ": " + item.title) #label(item.name)]
    block(sticky: true, item.caption)
    if "figure" in item {
      align(center, layout(size => {
        let natural = measure(image(item.figure))
        let factor = calc.min(1, size.width / natural.width, 228mm / natural.height)
        image(item.figure, width: factor * natural.width, alt: item.caption)
      }))
    } else if "tables" in item {
      for part in item.tables { format-table(part) }
      format-notes(item.notes)
    } else {
      format-missing(item.missing_reason)
    }
  })
  if item.at("tables", default: ()).any(part => part.is_landscape) { page(flipped: true, body) } else { body }
}
"""
