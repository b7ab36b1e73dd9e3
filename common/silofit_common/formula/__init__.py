"""R's formulas. The analyst's side parses the text, and a site gets only a closed, typed tree."""
