roundel_layer(roundel_controller
  SOURCES agreement.cc codec.cc coordinator.cc deadlock.cc fusion.cc ledger.cc member.cc verdicts.cc
          routing/hub.cc routing/relay.cc routing/routes.cc routing/trunk.cc routing/uplink.cc
  USES roundel_process_sets)
