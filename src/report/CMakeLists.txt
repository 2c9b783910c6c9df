weft_library(report USES weft_core PRIVATE weft_session)

# The files of page/ become one string in the program.
foreach(name style.css dom.js chart.js runs.js profile.js topology.js plans.js main.js)
  file(READ page/${name} ${name})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/${name})
endforeach()
configure_file(page/page.html.in page.inc @ONLY)
target_include_directories(weft_report PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
